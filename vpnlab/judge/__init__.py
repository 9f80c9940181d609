"""The judge: a pure function of a recording. It knows no case by its id and no client by its name."""
