// The store's programs.
#include <absl/container/flat_hash_set.h>

#include "server/engine/store/session.h"

namespace kernelserve::engine {
namespace {

ProgramInfo InfoOf(const std::string& handle, const StoredProgram& program) {
  ProgramInfo info = program.info;
  info.handle = handle;
  return info;
}

}  // namespace

void Session::EraseTensor(const std::string& handle) {
  const auto found = tensors.find(handle);
  if (found == tensors.end()) return;
  // A program would keep the memory that the caller wants back.
  for (auto entry = programs.begin(); found->second.use_count() > 1 && entry != programs.end();
       ++entry) {
    Result<std::shared_ptr<StoredProgram>>& program = entry->second.program;
    if (!program.ok() || !(*program)->accesses->ConflictsWith({found->second->id(), true}))
      continue;
    program = FailedPrecondition("program ", Quote(entry->first), " can no longer run: tensor ",
                                 Quote(handle), ", which its steps name, was released");
  }
  unsealed.erase(handle);
  tensors.erase(found);
}

Result<Reservation> TensorStore::ReserveForProgram(Session& session, int64_t host_bytes) {
  constexpr std::string_view kUnits = "bytes of host memory for stored programs";
  KS_ASSIGN_OR_RETURN(Reservation reserved, program_bytes_.Reserve(host_bytes, kUnits));
  Budget& own = session.quota->program_bytes;
  std::optional<Reservation> share = own.TryReserve(host_bytes);
  if (!share) {
    return ResourceExhausted("this needs ", host_bytes, " ", kUnits, ", but ",
                             session.quota_holder(), " already uses ", own.used(), " of its ",
                             own.limit());
  }
  reserved.Join(*std::move(share));
  return reserved;
}

std::optional<Reservation> TensorStore::ReserveQuota(Session& session, int64_t bytes) {
  return session.quota->bytes.TryReserve(bytes);
}

Result<ProgramInfo> TensorStore::PublishProgram(Session& session,
                                                const std::shared_ptr<StoredProgram>& program,
                                                const std::string& release_key) {
  const std::string handle = NewName('p');
  const absl::MutexLock lock(&mutex_);
  KS_RETURN_IF_ERROR(session.CheckMayPublish(release_key));
  if (std::ssize(session.programs) >= limits_.session_programs) {
    return NotRun(ResourceExhausted("the session is at its limit of ", limits_.session_programs,
                                    " programs"));
  }
  // One may have been released while the program waited.
  for (const std::shared_ptr<Tensor>& tensor : program->named) {
    KS_RETURN_IF_ERROR(FindLocked(session, tensor->handle_).status());
  }
  session.programs.emplace(handle, Session::ProgramEntry{program, release_key, now_()});
  return InfoOf(handle, *program);
}

Result<std::shared_ptr<const StoredProgram>> TensorStore::FindProgram(Session& session,
                                                                      std::string_view handle) {
  const absl::MutexLock lock(&mutex_);
  if (const auto own = session.programs.find(handle); own != session.programs.end()) {
    if (session.is_default) own->second.last_use = now_();
    KS_RETURN_IF_ERROR(own->second.program.status());
    return *own->second.program;
  }
  if (const auto model = models_.find(handle); model != models_.end()) return model->second;
  return MissingProgram(handle);
}

Result<std::vector<ProgramInfo>> TensorStore::ListPrograms(Session& session,
                                                           std::span<const std::string> handles) {
  absl::flat_hash_set<std::string_view> listed;  // Once each, so that the reply stays bounded.
  std::vector<ProgramInfo> infos;
  for (const std::string& handle : handles) {
    if (!listed.insert(handle).second) continue;
    KS_ASSIGN_OR_RETURN(const auto program, FindProgram(session, handle));
    infos.push_back(InfoOf(handle, *program));
  }
  const absl::MutexLock lock(&mutex_);
  if (!handles.empty() || session.is_shared()) return infos;
  for (const auto& [handle, entry] : session.programs) {
    if (entry.program.ok()) infos.push_back(InfoOf(handle, **entry.program));
  }
  return infos;
}

Status TensorStore::ReleasePrograms(Session& session, std::span<const std::string> handles) {
  Status status;
  std::vector<decltype(session.programs)::node_type> released;  // Outlives the lock below.
  const absl::MutexLock lock(&mutex_);
  for (const std::string& handle : handles) {
    if (auto entry = session.programs.extract(handle)) {
      released.push_back(std::move(entry));
    } else if (status.ok()) {
      status = models_.contains(handle)
                   ? FailedPrecondition(Quote(handle), " is a model, so it is never released")
                   : MissingProgram(handle);
    }
  }
  return status;
}

Result<ProgramInfo> TensorStore::AdoptModel(Session& staging, const std::string& handle,
                                            const std::string& name) {
  const absl::MutexLock lock(&mutex_);
  const std::shared_ptr<StoredProgram> program = *staging.programs.at(handle).program;
  if (name.empty()) return InvalidArgument("a model needs a name");
  if (models_.contains(name)) return InvalidArgument("another model has this name");
  program->is_model = true;
  models_[name] = program;
  return InfoOf(name, *program);
}

std::vector<ProgramInfo> TensorStore::ListModels() const {
  std::vector<ProgramInfo> infos;
  const absl::MutexLock lock(&mutex_);
  infos.reserve(models_.size());
  for (const auto& [name, program] : models_) infos.push_back(InfoOf(name, *program));
  return infos;
}

Status TensorStore::MissingProgram(std::string_view handle) const {
  const Status missing =
      handle.starts_with("p-")
          ? Missing("program", handle, "it was released, or belongs to another session")
          : NotFound("the server has no model ", Quote(handle),
                     models_.empty() ? ", as it has loaded none" : "");
  return missing.WithReason(ErrorReason::kProgramLost);
}

}  // namespace kernelserve::engine
