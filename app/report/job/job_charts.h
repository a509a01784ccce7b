#pragma once

#include "app/report/job/history.h"
#include "app/report/page/document.h"
#include "app/report/page/svg.h"
#include "planner/advice/answer.h"

namespace headroom::report {

// Memory over an update, and the lanes over the same time.
std::vector<Figure> update_charts(const Answer& answer, const JobHistory& history);
// For a job whose peak falls outside its updates.
Figure peak_chart(const Answer& answer, const JobHistory& history);

// By update. Neither has a point that is not finite.
struct Losses {
  std::vector<Point> training;
  std::vector<Point> evaluation;
};
Figure loss_chart(const Losses& losses);

}  // namespace headroom::report
