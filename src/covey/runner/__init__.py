"""The process that computes one shard; on the lead, also scheduling and sampling."""
