"""Linear algebra from products and elementwise operations."""
