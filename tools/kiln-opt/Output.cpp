#include "Output.h"

#include "llvm/Support/FileSystem.h"

namespace kiln {
namespace fs = llvm::sys::fs;

/// Where LLVM's own `writeToOutput` would abort for a failed write, this gives the cause.
static llvm::Error writeAll(llvm::raw_fd_ostream &file, StringRef text) {
  (file << text).flush();
  std::error_code problem = file.error();
  file.clear_error();
  return llvm::errorCodeToError(problem);
}

static llvm::Error writeInPlace(StringRef path, StringRef text) {
  std::error_code problem;
  llvm::raw_fd_ostream file(path, problem);
  return problem ? llvm::errorCodeToError(problem) : writeAll(file, text);
}

static llvm::Error replace(StringRef path, StringRef text) {
  llvm::SmallString<128> target;
  if (fs::real_path(path, target))
    target = path;
  llvm::ErrorOr<fs::perms> old = fs::getPermissions(target);
  llvm::Expected<fs::TempFile> draft =
      fs::TempFile::create(target + ".%%%%%%.draft", old ? *old : fs::all_read | fs::all_write);
  // A file can be writable although no draft can be made beside it, as in a read-only folder.
  if (!draft) {
    std::error_code problem = llvm::errorToErrorCode(draft.takeError());
    return problem == std::errc::no_space_on_device ? llvm::errorCodeToError(problem)
                                                    : writeInPlace(path, text);
  }
  llvm::raw_fd_ostream file(draft->FD, /*shouldClose=*/false);
  if (llvm::Error problem = writeAll(file, text))
    return llvm::joinErrors(std::move(problem), draft->discard());
  return draft->keep(target);
}

LogicalResult writeOutput(StringRef path, StringRef text) {
  bool isStream = path == "-" || (fs::exists(path) && !fs::is_regular_file(path));
  llvm::Error problem = isStream ? writeInPlace(path, text) : replace(path, text);
  if (!problem)
    return success();
  llvm::errs() << "error: cannot write " << path << ": " << toString(std::move(problem)) << "\n";
  return failure();
}

} // namespace kiln
