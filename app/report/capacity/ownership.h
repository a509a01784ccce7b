// Computes the cost of owning a server, and when it has paid for itself.
#pragma once

#include "app/report/capacity/request.h"

namespace headroom::report {

struct Ownership {
  double power_cost_per_hour = 0;
  // An hour's training costs its share of the purchase price, and the power. This is empty without a price.
  std::optional<double> cost_per_hour;
  std::optional<double> rent_per_hour;  // As many of the same GPUs cost this to rent.
  // The hours of training after which the rent saved equals the price. Empty where that never comes, or is not known.
  std::optional<double> break_even_hours;
  double break_even_seconds = 0;      // This is calendar time, at the server's utilisation.
  double break_even_utilisation = 0;  // It breaks even within its lifetime from this on, which may be above 1.
};

Ownership ownership_of(const Server& server, const Request& request);

}  // namespace headroom::report
