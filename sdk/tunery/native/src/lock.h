// The one lock of the runtime. A fork waits for it, so that a child finds what it guards whole.
#pragma once

void lock(void);
void unlock(void);
