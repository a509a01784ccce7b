// Numbers with units, as people type them. What could be read in two ways is refused.
#pragma once

#include <cstdint>
#include <string>

#include "app/report/capacity/entries.h"

namespace headroom::report {

int64_t read_whole_number(const Entry& entry, int64_t least, int64_t most);
double read_tokens(const Entry& entry);  // 2e9, 2B, 2 billion, 2,000,000,000
double read_epochs(const Entry& entry);
double read_share(const Entry& entry);  // 0.6, 60%
double read_kilowatts(const Entry& entry);
double read_deadline_seconds(const Entry& entry);
double read_lifetime_seconds(const Entry& entry);

// Reads amounts, and holds them all to one currency.
class MoneyReader {
 public:
  double read_sum(const Entry& entry);                         // $12,000, 12k
  double read_rate(const Entry& entry, std::string_view per);  // 1.80, $1.80/h; `per` lists the unit's spellings
  void take_currency(const Entry& entry, std::string_view mark);

  const std::string& currency() const { return currency_; }

 private:
  std::string without_currency(const Entry& entry, std::string_view text);

  std::string currency_;
};

}  // namespace headroom::report
