"""Host code: checks, kernel selection, PDL, the compile cache and the torch operators. Private."""
