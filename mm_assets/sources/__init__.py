"""Tables to rows, and the paths and URLs in them to bytes."""
