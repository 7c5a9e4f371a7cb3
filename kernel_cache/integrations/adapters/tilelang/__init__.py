"""TileLang: each kernel's folder in its cache, under a key that is completed first."""
