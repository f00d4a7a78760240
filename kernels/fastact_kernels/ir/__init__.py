"""The intermediate representation (IR): expression graphs, and the transformations of them."""
