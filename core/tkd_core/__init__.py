"""What host and agent share: records, features, the filter, the bundle format and the protocol."""
