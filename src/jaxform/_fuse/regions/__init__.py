"""Finding the regions of a program that make large arrays and give small ones."""
