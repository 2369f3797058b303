// Waiting for SIGTERM, SIGINT or news of a child. All of it is the process's, and lasts for its
// life.
#pragma once

namespace kernelserve::signals {

// Call it first. It also ignores SIGPIPE, so that a log without a reader does not end the server.
void Catch();

// Whether SIGTERM or SIGINT has come.
bool StopRequested();

// Readable once one of the signals has come or Wake has been called, until the next Wait.
int WakeDescriptor();
// Returns once that is readable, even if it became so before this call.
void Wait();
// Or after `seconds`.
void WaitAtMost(double seconds);
// Safe on any thread.
void Wake();

}  // namespace kernelserve::signals
