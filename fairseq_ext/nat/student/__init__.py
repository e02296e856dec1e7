"""The `nat_fertility` model."""
