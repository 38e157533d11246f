"""From a notebook's cells to its marks, by running them; and which marks count."""
