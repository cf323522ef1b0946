"""Running a region of a program on blocks of one axis, so that its large arrays are never whole."""
