// `setup.py` gives this file the flags of its instruction set.
#include "handlers.h"
