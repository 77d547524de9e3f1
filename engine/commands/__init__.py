"""What users ask for, one to a file. The package `azr` exports these, and the command line calls them."""
