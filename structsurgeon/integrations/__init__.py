"""Every use of a private name of another library."""
