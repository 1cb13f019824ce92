"""The host side of paged decode attention."""
