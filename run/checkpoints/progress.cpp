#include "run/checkpoints/progress.h"

#include <cfloat>
#include <nlohmann/json.hpp>

namespace headroom {
namespace {

OrderedJson number_or_null(const std::optional<double>& number) {
  return number ? OrderedJson(*number) : OrderedJson();
}

std::optional<double> optional_number(const JsonFields& fields, const char* key) {
  return fields.has(key) ? std::optional(fields.number(key, -DBL_MAX, DBL_MAX)) : std::nullopt;
}

}  // namespace

OrderedJson progress_to_json(const Progress& progress) {
  const Evaluations& evaluations = progress.evaluations;
  const LossTrend& trend = progress.trend;
  return {{"step", progress.step},
          {"applied_updates", progress.applied_updates},
          {"loss_scale", progress.loss_scale},
          {"steps_since_overflow", progress.steps_since_overflow},
          {"initial_loss_scale", number_or_null(progress.initial_loss_scale)},
          {"first_loss", number_or_null(progress.first_loss)},
          {"last_loss", number_or_null(progress.last_loss)},
          {"evaluations",
           {{"data", evaluations.fingerprint},
            {"first_loss", number_or_null(evaluations.first_loss)},
            {"last_loss", number_or_null(evaluations.last_loss)},
            {"best_loss", number_or_null(evaluations.best_loss)},
            {"best_step", evaluations.best_step}}},
          {"trend",
           {{"first_probe_loss", number_or_null(trend.first_probe_loss)},
            {"sequences", trend.sequences},
            {"average_loss", trend.average_loss},
            {"lowest_average_loss", number_or_null(trend.lowest_average_loss)},
            {"diverged", trend.has_diverged}}}};
}

Progress read_progress(const JsonFields& fields) {
  Progress progress{.step = fields.integer("step", 0, INT64_MAX),
                    .applied_updates = fields.integer("applied_updates", 0, INT64_MAX),
                    .loss_scale = fields.number("loss_scale", 0, DBL_MAX),
                    .steps_since_overflow = fields.integer("steps_since_overflow", 0, INT64_MAX),
                    .initial_loss_scale = optional_number(fields, "initial_loss_scale"),
                    .first_loss = optional_number(fields, "first_loss"),
                    .last_loss = optional_number(fields, "last_loss")};
  if (fields.has("evaluations")) {
    const JsonFields each = fields.object("evaluations");
    progress.evaluations = {each.text("data"), optional_number(each, "first_loss"), optional_number(each, "last_loss"),
                            optional_number(each, "best_loss"), each.integer("best_step", 0, INT64_MAX)};
  }
  if (fields.has("trend")) {
    const JsonFields each = fields.object("trend");
    progress.trend = {optional_number(each, "first_probe_loss"), each.integer("sequences", 0, INT64_MAX),
                      each.number("average_loss", -DBL_MAX, DBL_MAX), optional_number(each, "lowest_average_loss"),
                      each.flag_or("diverged", false)};
  }
  return progress;
}

}  // namespace headroom
