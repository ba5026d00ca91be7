"""Element types that a GPU lacks, carried in types that it has."""
