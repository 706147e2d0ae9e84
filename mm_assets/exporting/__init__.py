"""A version, written again for a trainer that reads no tars."""
