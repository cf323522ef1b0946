"""Running a whole batch's program on tiles of its examples, with the same results."""
