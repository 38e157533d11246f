"""Works out, without running anything, which statements of a notebook each answer needs."""
