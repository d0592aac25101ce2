"""Every use of a private name or an unwritten habit of another library, so that its upgrades break one folder."""
