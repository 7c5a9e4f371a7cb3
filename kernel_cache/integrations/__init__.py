"""kcache inside other tools."""
