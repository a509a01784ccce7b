#include "run/launch/folder_lock.h"

#include <gtest/gtest.h>

#include "helpers.h"
#include "support/errors.h"

namespace headroom {
namespace {

int no_flock(int /*descriptor*/, int /*operation*/) {
  errno = ENOSYS;
  return -1;
}

TEST(FolderLock, KeepsASecondRunOutWhereThereIsNoFlock) {
  const ScratchFolder folder;
  const FolderLock::Options options{std::chrono::milliseconds(5), /*silent_heartbeats=*/10'000, no_flock};
  {
    const FolderLock first(folder.path(), options);
    EXPECT_THROW(FolderLock(folder.path(), options), InputError);
    EXPECT_TRUE(fs::exists(folder.path() / kLockFile));
  }
  EXPECT_FALSE(fs::exists(folder.path() / kLockFile));
}

TEST(FolderLock, TakesOverFromARunThatWasKilledOnAnotherNode) {
  const ScratchFolder folder;
  write_file_atomically(folder.path() / kLockFile, "another-node 1 1\n");
  const FolderLock lock(folder.path(), {std::chrono::milliseconds(5), /*silent_heartbeats=*/3});
  EXPECT_FALSE(read_text_file(folder.path() / kLockFile).starts_with("another-node"));
}

}  // namespace
}  // namespace headroom
