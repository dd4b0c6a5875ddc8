"""`service install`: `plan` works out every file and changes nothing; `install` carries it out."""
