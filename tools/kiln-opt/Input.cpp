#include "Input.h"
#include "kiln/Limits.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Support/FileUtilities.h"
#include "llvm/Support/ConvertUTF.h"

namespace kiln {

/// The number of the first line that is nested too deeply, or 0.
static size_t lineNestedTooDeeply(StringRef text) {
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') {
      for (++at; at < text.size() && text[at] != '"' && text[at] != '\n'; ++at)
        at += text[at] == '\\';
    } else if (text.substr(at).starts_with("//")) {
      // Each part of a split file starts afresh.
      depth = text.substr(at).starts_with("// -----") ? 0 : depth;
      at = std::min(text.find('\n', at), text.size());
    } else if (text.substr(at).starts_with("->")) {
      ++at;
    } else if (text[at] == ')' || text[at] == ']' || text[at] == '}' || text[at] == '>') {
      depth = std::max(depth - 1, 0);
    } else if (text[at] == '(' || text[at] == '[' || text[at] == '{' || text[at] == '<') {
      if (++depth > kDeepestNesting)
        return text.take_front(at).count('\n') + 1;
    }
  }
  return 0;
}

std::unique_ptr<llvm::MemoryBuffer> readInput(StringRef path) {
  std::string problem;
  std::unique_ptr<llvm::MemoryBuffer> file = openInputFile(path, &problem);
  if (!file) {
    llvm::errs() << "error: " << problem << "\n";
    return nullptr;
  }
  if (isBytecode(*file))
    return file;

  // Windows PowerShell writes UTF-16.
  StringRef text = file->getBuffer(), name = file->getBufferIdentifier();
  std::string converted;
  if (ArrayRef bytes(text.data(), text.size());
      llvm::hasUTF16ByteOrderMark(bytes) && llvm::convertUTF16ToUTF8String(bytes, converted))
    text = converted;
  text.consume_front("\xEF\xBB\xBF");
  if (size_t line = lineNestedTooDeeply(text)) {
    llvm::errs() << name << ":" << line << ": error: brackets can be nested at most "
                 << kDeepestNesting << " deep\n";
    return nullptr;
  }
  return text.data() == file->getBufferStart() ? std::move(file)
                                               : llvm::MemoryBuffer::getMemBufferCopy(text, name);
}

} // namespace kiln
