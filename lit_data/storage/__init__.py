"""Getting bytes, and keeping them. It knows no file format."""
