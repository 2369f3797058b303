// Gives a crashed process a moment to answer its callers. They would otherwise see a lost
// connection, and retry the request that caused it on every replica.
#pragma once

namespace kernelserve::crash {

// From now on a thread that raises a fatal signal calls signals::Wake and stands still. The signal
// takes its usual course after Proceed, or after two seconds, since the thread may hold any lock.
void Delay();

// The signal that came, or 0.
int Signal();

[[noreturn]] void Proceed();

}  // namespace kernelserve::crash
