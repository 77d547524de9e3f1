"""SGLang, spoken to over HTTP and never imported: one server, a fleet of them, and weights by broadcast."""
