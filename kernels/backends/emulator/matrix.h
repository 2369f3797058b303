// The matrix instructions, with each lane's registers laid out as the vendors document them:
// NVIDIA's PTX ISA for mma, ldmatrix and cp.async, and the output of AMD's Matrix Instruction
// Calculator for MFMA. These share no code with backends/mma, whose layouts they check.
#pragma once

#include <cstdint>

namespace kernelserve::emulator {

// mma.sync.aligned.m16n8k16.row.col.f32.{f16,bf16}: c += a·b.
void MmaSync(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], bool bf16);

// ldmatrix.sync.aligned.m8n8.x4[.trans].b16. A bank conflict is a fault, which checks swizzles.
void LoadMatrices(uint32_t (&out)[4], const void* row, bool transposed);

// v_mfma_f32_16x16x16_{f16,bf16}: c += a·b.
void Mfma(float (&c)[4], const uint32_t (&a)[2], const uint32_t (&b)[2], bool bf16);

// Whether any lane of the wave votes yes. No lane returns before all have called.
bool AnyLane(bool vote);

// cp.async of 16 bytes, or of zeros. `to` holds NaN from now until the wait that covers the copy.
void CopyAsync(void* to, const void* from, bool present);
void CommitCopies();
void WaitForCopies(int groups_left);
// After a fault, whose threads never waited.
void ForgetCopies();

}  // namespace kernelserve::emulator
