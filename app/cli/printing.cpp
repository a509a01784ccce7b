#include "app/cli/printing.h"

#include <fmt/format.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "planner/advice/answer_json.h"
#include "planner/advice/text.h"
#include "support/errors.h"
#include "support/files.h"

namespace headroom {

bool uses_colour() { return isatty(STDOUT_FILENO) != 0 && !environment_variable("NO_COLOR"); }

int print_answer(const Answer& answer, bool as_json) {
  fmt::print("{}", as_json ? format_json(answer_to_json(answer)) : format_answer(answer, uses_colour()));
  return answer.prediction.can_run() ? kExitDone : kExitDoesNotFit;
}

int print_comparison(const Answer& first, const Answer& second, const std::string& flags, bool as_json) {
  OrderedJson json = answer_to_json(first);
  json["compare"] = answer_to_json(second);
  fmt::print("{}", as_json ? format_json(json) : format_comparison(first, second, flags, uses_colour()));
  return first.prediction.can_run() ? kExitDone : kExitDoesNotFit;
}

}  // namespace headroom
