/* A shared library that `deltafold ab` must refuse. */
int unrelated(void) { return 0; }
