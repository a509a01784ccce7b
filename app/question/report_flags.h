// The flags of `report`, and those that ask for one job's page and trace.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace headroom {

struct JobFiles {
  std::string html;
  std::string trace;
};

// A flag of `report`, or the key of the same name in its file.
struct ReportOption {
  std::string_view name;  // without dashes
  std::string_view help;
  bool is_list = false;
};

inline constexpr auto kReportOptions = std::to_array<ReportOption>({
    {"model", "Presets, Hub ids, folders or config.json files, separated by commas", true},
    {"gpu", "Types, from `headroom gpus` or profile files [this machine's]", true},
    {"gpus", "Counts [1,2,4,8]", true},
    {"seq-len", "Tokens in the longest sample; several, to compare them [the data's]", true},
    {"tuning", "Any of full, lora, qlora [full]", true},
    {"stack", "Any of native, hf, torch [native]", true},
    {"tokens", "Tokens to train on, over all epochs, as in 500M or 2B [1B]"},
    {"data", "A data file, to count them in"},
    {"epochs", "Passes over --data [3]"},
    {"price", "Of a GPU for an hour, as in a100-80gb=1.80,l4=0.60; one bare number is for every type", true},
    {"currency", "Of every amount, as in USD [the sign that they carry]"},
    {"deadline", "As in 36h, 10d or '2 weeks'; a bare number is days"},
    {"budget", "For one training run"},
    {"server",
     "One owned or on offer, as in name=Rack,gpu=l40s,gpus=8,host-ram=1TB,price=90000,power=4kW,lifetime=4y,"
     "utilisation=60%; repeatable",
     true},
    {"electricity", "The price of a kWh, for servers"},
    {"title", "Of the report"},
});

struct GivenFlag {
  std::string name;  // without dashes
  std::string value;
};

// A flag that `report` hands on to `plan` for every cell.
struct SharedFlag {
  std::string name;
  bool takes_value = true;
};

struct ReportFlags {
  std::string file;
  std::vector<std::string> out_files;
  std::vector<GivenFlag> given;
  std::vector<SharedFlag> shareable;
  JobFiles job_files;
};

}  // namespace headroom
