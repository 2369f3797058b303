#include "kernels/core/kernel.h"
#include "kernels/lib/cublaslt/matmul.h"

// nvcc can be installed without cuBLAS.
#if __has_include(<cublasLt.h>)

#include <cublasLt.h>
#include <dlfcn.h>

#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/backends/gpu/gpu_stream.h"
#include "kernels/backends/gpu/runtime.h"

namespace kernelserve {
namespace cublaslt {
namespace {

#define KS_LT_FUNCTIONS(X)        \
  X(Create)                       \
  X(GetStatusString)              \
  X(Matmul)                       \
  X(MatmulAlgoGetHeuristic)       \
  X(MatmulDescCreate)             \
  X(MatmulDescDestroy)            \
  X(MatmulDescSetAttribute)       \
  X(MatmulPreferenceCreate)       \
  X(MatmulPreferenceDestroy)      \
  X(MatmulPreferenceSetAttribute) \
  X(MatrixLayoutCreate)           \
  X(MatrixLayoutDestroy)          \
  X(MatrixLayoutSetAttribute)

struct Library {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declarator.
#define KS_LT_DECLARE(name) decltype(&cublasLt##name) name = nullptr;
  KS_LT_FUNCTIONS(KS_LT_DECLARE)
#undef KS_LT_DECLARE

  Status Check(cublasStatus_t status) const {
    return status == CUBLAS_STATUS_SUCCESS ? Status()
                                           : Internal("cuBLASLt: ", GetStatusString(status));
  }
};

Result<void*> OpenLibrary() {
  const std::string name = StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR);
  std::vector<std::string> paths = {name};
  if (const char* home = std::getenv("CUDA_HOME")) paths.push_back(StrCat(home, "/lib64/", name));
  paths.push_back(StrCat("/usr/local/cuda/lib64/", name));
  std::string first_error;
  for (const std::string& path : paths) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    if (first_error.empty()) first_error = dlerror();
  }
  return Decline(first_error, "; nor does it load from $CUDA_HOME/lib64 or /usr/local/cuda/lib64");
}

Result<Library> LoadLibrary() {
  KS_ASSIGN_OR_RETURN(void* const opened, OpenLibrary());
  Library lt;
#define KS_LT_LOAD(name)                                                          \
  lt.name = reinterpret_cast<decltype(lt.name)>(dlsym(opened, "cublasLt" #name)); \
  if (lt.name == nullptr) return Decline("this cuBLASLt has no cublasLt" #name);
  KS_LT_FUNCTIONS(KS_LT_LOAD)
#undef KS_LT_LOAD
  return lt;
}

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

cudaDataType CudaType(DType dtype) {
  if (dtype == DType::kF32) return CUDA_R_32F;
  if (dtype == DType::kE4M3) return CUDA_R_8F_E4M3;
  return dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
}

// A batch of dense row-major [rows,columns] matrices, which cuBLAS sees as their transposes.
Result<Owned<cublasLtMatrixLayout_t>> MakeLayout(const Library& lt, DType dtype, int64_t batch,
                                                 int64_t stride, int64_t rows, int64_t columns) {
  cublasLtMatrixLayout_t layout = nullptr;
  KS_RETURN_IF_ERROR(
      lt.Check(lt.MatrixLayoutCreate(&layout, CudaType(dtype), columns, rows, columns)));
  Owned<cublasLtMatrixLayout_t> owned(layout, lt.MatrixLayoutDestroy);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    return lt.Check(lt.MatrixLayoutSetAttribute(layout, attribute, &value, sizeof(value)));
  };
  if (batch > 1) {
    KS_RETURN_IF_ERROR(set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch)));
    KS_RETURN_IF_ERROR(set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride));
  }
  return owned;
}

// cuBLAS is column-major, so it computes outᵀ = bᵀ·aᵀ: its A is our b.
Result<Owned<cublasLtMatmulDesc_t>> MakeOperation(const Library& lt, const LtProblem& problem,
                                                  const LtOperands& operands) {
  cublasLtMatmulDesc_t operation = nullptr;
  KS_RETURN_IF_ERROR(lt.Check(lt.MatmulDescCreate(
      &operation, problem.allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F,
      CUDA_R_32F)));
  Owned<cublasLtMatmulDesc_t> owned(operation, lt.MatmulDescDestroy);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    return lt.Check(lt.MatmulDescSetAttribute(operation, attribute, &value, sizeof(value)));
  };
  KS_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_TRANSA, problem.trans_b ? CUBLAS_OP_T : CUBLAS_OP_N));
  KS_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_TRANSB, problem.trans_a ? CUBLAS_OP_T : CUBLAS_OP_N));
  if (problem.addend == LtAddend::kBias) {
    KS_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS));
    KS_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands.c));
  }
  if (problem.dtype == DType::kE4M3) {
#if CUBLAS_VERSION >= 120800
    for (const auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE}) {
      KS_RETURN_IF_ERROR(set(mode, int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0}));
    }
    KS_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, operands.b_scales));
    KS_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, operands.a_scales));
#else
    return Decline("this build's cuBLAS is older than 12.8, and has no block scales");
#endif
  }
  return owned;
}

struct Layouts {
  Owned<cublasLtMatrixLayout_t> a, b, c, out;
};

Result<Layouts> MakeLayouts(const Library& lt, const LtProblem& p) {
  const int64_t c_stride = p.addend == LtAddend::kMatrix ? p.c_batch_stride : p.m * p.n;
  KS_ASSIGN_OR_RETURN(auto a, MakeLayout(lt, p.dtype, p.batch, p.a_batch_stride,
                                         p.trans_a ? p.k : p.m, p.trans_a ? p.m : p.k));
  KS_ASSIGN_OR_RETURN(auto b, MakeLayout(lt, p.dtype, p.batch, p.b_batch_stride,
                                         p.trans_b ? p.n : p.k, p.trans_b ? p.k : p.n));
  KS_ASSIGN_OR_RETURN(auto c, MakeLayout(lt, p.out_dtype, p.batch, c_stride, p.m, p.n));
  KS_ASSIGN_OR_RETURN(auto out, MakeLayout(lt, p.out_dtype, p.batch, p.m * p.n, p.m, p.n));
  return Layouts{std::move(a), std::move(b), std::move(c), std::move(out)};
}

Result<Owned<cublasLtMatmulPreference_t>> MakePreference(const Library& lt,
                                                         const LtProblem& problem) {
  cublasLtMatmulPreference_t preference = nullptr;
  KS_RETURN_IF_ERROR(lt.Check(lt.MatmulPreferenceCreate(&preference)));
  Owned<cublasLtMatmulPreference_t> owned(preference, lt.MatmulPreferenceDestroy);
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    return lt.Check(lt.MatmulPreferenceSetAttribute(preference, attribute, &value, sizeof(value)));
  };
  KS_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, problem.workspace_limit));
  // The other ways to join the parts of a split k round them to the output's dtype.
  KS_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE}));
  if (problem.dtype == DType::kF32 && !problem.allow_tf32) {
    // Environment variables could otherwise move f32 to the matrix units.
    KS_RETURN_IF_ERROR(set(CUBLASLT_MATMUL_PREF_IMPL_MASK,
                           ~uint64_t{CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK}));
  }
  return owned;
}

// The library's handle for one device, and the algorithms chosen on it lately.
class Context {
 public:
  static Result<Context*> For(const DeviceInfo& device) {
    static const Result<Library> library = LoadLibrary();
    // Never destroyed: the runtime may be gone by then.
    static auto* const contexts = new std::map<int, Context>;
    static std::mutex mutex;
    if (!library.ok()) return library.status();
    const int index = std::stoi(device.id.substr(device.id.find(':') + 1));
    KS_RETURN_IF_ERROR(gpu::SelectDevice(index));
    const std::scoped_lock lock(mutex);
    if (!contexts->contains(index)) {
      cublasLtHandle_t handle = nullptr;
      const Status created = library->Check(library->Create(&handle));
      if (!created.ok()) return Decline(created.message());
      contexts->try_emplace(index, *library, handle);
    }
    return &contexts->at(index);
  }

  Context(const Library& lt, cublasLtHandle_t handle) : lt_(lt), handle_(handle) {}

  Result<LtPlan> Plan(const LtProblem& problem) {
    constexpr size_t kMaxPlans = 1024;
    const std::scoped_lock lock(mutex_);
    if (const auto found = plans_.find(problem); found != plans_.end()) return found->second;
    Result<LtPlan> plan = Choose(problem);
    if (!plan.ok()) return Decline(plan.status().message());
    if (plans_.size() == kMaxPlans) {
      plans_.erase(oldest_first_.front());
      oldest_first_.pop_front();
    }
    oldest_first_.push_back(plans_.emplace(problem, *plan).first);
    return plan;
  }

 private:
  Result<LtPlan> Choose(const LtProblem& problem) const {
    // The heuristic only looks at the alignment of a bias and of scales.
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* const aligned = reinterpret_cast<const void*>(kAlignment);
    const LtOperands some = {.c = aligned, .a_scales = aligned, .b_scales = aligned};
    KS_ASSIGN_OR_RETURN(const auto operation, MakeOperation(lt_, problem, some));
    KS_ASSIGN_OR_RETURN(const auto preference, MakePreference(lt_, problem));
    KS_ASSIGN_OR_RETURN(Layouts made, MakeLayouts(lt_, problem));
    const auto layouts = std::make_shared<const Layouts>(std::move(made));
    cublasLtMatmulHeuristicResult_t choice = {};
    int found = 0;
    KS_RETURN_IF_ERROR(lt_.Check(lt_.MatmulAlgoGetHeuristic(
        handle_, operation.get(), layouts->b.get(), layouts->a.get(), layouts->c.get(),
        layouts->out.get(), preference.get(), 1, &choice, &found)));
    if (found == 0) return Decline("cuBLASLt has no algorithm for it");
    return LtPlan{static_cast<int64_t>(choice.workspaceSize),
                  [=, this](const LtOperands& operands, Stream* stream) {
                    return Launch(problem, *layouts, choice, operands, stream);
                  }};
  }

  Status Launch(const LtProblem& problem, const Layouts& layouts,
                const cublasLtMatmulHeuristicResult_t& choice, const LtOperands& operands,
                Stream* stream) const {
    const gpu::NativeStream native = gpu::Native(stream);
    // Made anew, as it holds addresses and launches may be concurrent.
    KS_ASSIGN_OR_RETURN(const auto operation, MakeOperation(lt_, problem, operands));
    const bool adds_matrix = problem.addend == LtAddend::kMatrix;
    const float beta = adds_matrix ? operands.beta : 0;
    KS_RETURN_IF_ERROR(lt_.Check(
        lt_.Matmul(handle_, operation.get(), &operands.alpha, operands.b, layouts.b.get(),
                   operands.a, layouts.a.get(), &beta, adds_matrix ? operands.c : operands.out,
                   layouts.c.get(), operands.out, layouts.out.get(), &choice.algo,
                   operands.workspace, choice.workspaceSize, native)));
    return stream->on_launch ? stream->on_launch("cublasLtMatmul") : Status();
  }

  const Library lt_;
  cublasLtHandle_t handle_;
  std::mutex mutex_;
  std::map<LtProblem, LtPlan> plans_;
  std::deque<std::map<LtProblem, LtPlan>::iterator> oldest_first_;
};

}  // namespace
}  // namespace cublaslt

Result<LtPlan> PlanLt(const LtProblem& problem, const DeviceInfo& device) {
  KS_ASSIGN_OR_RETURN(auto* const context, cublaslt::Context::For(device));
  return context->Plan(problem);
}

}  // namespace kernelserve

#else

namespace kernelserve {

Result<LtPlan> PlanLt(const LtProblem& /*problem*/, const DeviceInfo& /*device*/) {
  return Decline("this build was made without cuBLAS's headers");
}

}  // namespace kernelserve

#endif
