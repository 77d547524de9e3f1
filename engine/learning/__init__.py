"""The learner process: packing, loss, sharding and weight publishing."""
