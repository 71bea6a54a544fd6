"""gangrun inside other libraries."""
