#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>

#include "app/cli/commands.h"
#include "app/report/capacity/formats.h"
#include "app/report/output_file.h"
#include "support/errors.h"

namespace headroom {
namespace {

report::OutputFile output_named(const std::string& file) {
  using enum report::FileKind;
  const std::map<std::string, report::FileKind> kinds = {
      {".html", page}, {".htm", page}, {".md", markdown_report}, {".csv", csv_report}, {".json", json_report}};
  const auto kind = kinds.find(lowercase(fs::path(file).extension().string()));
  if (kind == kinds.end()) throw InputError(fmt::format("--out: '{}' must end in .html, .md, .csv or .json", file));
  return {file, "--out", kind->second};
}

std::vector<fs::path> inputs_of(const report::Request& request, const std::string& file) {
  std::vector<fs::path> inputs = {file, request.data_file};
  for (const std::string& model : request.models) inputs.insert(inputs.end(), {model, fs::path(model) / "config.json"});
  for (const report::GpuType& type : request.gpu_types) inputs.emplace_back(type.name);
  for (const report::Server& server : request.servers) inputs.emplace_back(server.gpu.name);
  return inputs;
}

std::string format_as(report::FileKind kind, const report::Grid& grid) {
  if (kind == report::FileKind::json_report) return to_json(grid);
  if (kind == report::FileKind::csv_report) return to_csv(grid);
  return kind == report::FileKind::markdown_report ? to_markdown(whole_page(grid)) : to_html(whole_page(grid));
}

}  // namespace

int run_report(const Flags& flags) {
  std::vector<report::OutputFile> out_files;
  std::ranges::transform(flags.report.out_files, std::back_inserter(out_files), output_named);
  report::Request request = report::read_request(flags.report);
  report::check_can_write(out_files, inputs_of(request, flags.report.file));

  // Each cell frees what the next allocates again. Mapping that afresh took a third of the time.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TOP_PAD, 64 << 20);
  const report::Grid grid = compute_grid(std::move(request));
  for (const report::OutputFile& file : out_files) report::write_output(file, format_as(file.kind, grid));
  fmt::print("{}", flags.json ? to_json(grid) : to_terminal(out_files.empty() ? whole_page(grid) : summary_page(grid)));
  return kExitDone;
}

}  // namespace headroom
