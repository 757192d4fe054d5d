"""The Fsa type, its algebra, symbol tables, file formats and drawing."""
