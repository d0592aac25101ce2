"""Names that stored pickles hold. Nothing else imports them."""
