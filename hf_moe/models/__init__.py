"""All that knows Transformers' internals: the table of families, conversion, saving, sharding, merging and export."""
