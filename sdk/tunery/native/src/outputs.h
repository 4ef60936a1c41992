// Hands a call's results to its caller.
#pragma once

#include "value.h"

// The output shares its memory with nothing else. It is a copy only where that needs one.
bool make_output(const Value* value, tunery_tensor* output);
