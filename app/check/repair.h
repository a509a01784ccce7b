// Edits copies of a set-up's files until the job fits and its mistakes are gone. Each edit is judged by reading the
// edited files again, so what is reported is what they really say.
#pragma once

#include "app/check/examination.h"

namespace headroom {

struct Repair {
  setup::Workspace workspace;
  std::vector<fs::path> files;  // These are the user's, after a launch script if one had to be added.
  Examination examination;      // It is that of the edited files.
  bool has_edits = false;
  bool had_cure = false;  // Some change would have made the job fit, whether or not the files could take it.

  // With a model, that it fits. Without, that nothing is known to stop it.
  bool is_sound() const;
  // Returns an empty text where there are sound edits to write.
  std::string why_nothing_to_write() const;
};

// Keeps the global batch, the data and the result of training.
// Only with `searches` does it look past the changes that the answer lists, which can take seconds.
Repair repair(const setup::Workspace& workspace, const CheckRequest& request, const Examination& examination,
              bool searches);

// Puts the simplest change first, and those that alter the result of training last.
void order_by_simplicity(Answer& answer);

}  // namespace headroom
