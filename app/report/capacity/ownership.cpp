#include "app/report/capacity/ownership.h"

#include "app/report/page/figures.h"

namespace headroom::report {

Ownership ownership_of(const Server& server, const Request& request) {
  Ownership ownership{.power_cost_per_hour =
                          server.kilowatts.value_or(0) * request.price_per_kilowatt_hour.value_or(0)};
  if (server.gpu.price_per_hour)
    ownership.rent_per_hour = *server.gpu.price_per_hour * static_cast<double>(server.gpus);
  if (!server.price) return ownership;

  const double price = *server.price;
  const double price_per_hour_of_life = price > 0 ? price / (server.lifetime_seconds / kHourSeconds) : 0;
  ownership.cost_per_hour = (price_per_hour_of_life / server.utilisation) + ownership.power_cost_per_hour;
  const double saved_per_hour = ownership.rent_per_hour.value_or(0) - ownership.power_cost_per_hour;
  if (saved_per_hour <= 0) return ownership;
  ownership.break_even_hours = price / saved_per_hour;
  ownership.break_even_seconds = price / saved_per_hour * kHourSeconds / server.utilisation;
  ownership.break_even_utilisation = price_per_hour_of_life / saved_per_hour;
  return ownership;
}

}  // namespace headroom::report
