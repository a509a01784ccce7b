#include <fmt/format.h>
#include <malloc.h>

#include "app/cli/commands.h"
#include "app/report/capacity/formats.h"
#include "app/report/output_file.h"
#include "support/errors.h"

namespace headroom {
namespace {

std::string extension_of(const std::string& file) { return lowercase(fs::path(file).extension().string()); }

void check_out_file(const std::string& file, const std::vector<fs::path>& inputs) {
  if (!is_among(extension_of(file), ".html .htm .md .csv .json"))
    throw InputError(fmt::format("--out: '{}' must end in .html, .md, .csv or .json", file));
  for (const fs::path& input : inputs) {
    std::error_code ignored;
    if (fs::equivalent(file, input, ignored))
      throw InputError(fmt::format("--out: '{}' is one of the report's inputs; name another file", file));
  }
  report::check_can_write(file, "--out");
}

std::vector<fs::path> inputs_of(const report::Request& request, const std::string& file) {
  std::vector<fs::path> inputs = {file, request.data_file};
  for (const std::string& model : request.models) inputs.insert(inputs.end(), {model, fs::path(model) / "config.json"});
  for (const report::GpuType& type : request.gpu_types) inputs.emplace_back(type.name);
  for (const report::Server& server : request.servers) inputs.emplace_back(server.gpu.name);
  return inputs;
}

std::string format_for(const std::string& file, const report::Grid& grid) {
  const std::string extension = extension_of(file);
  if (extension == ".json") return to_json(grid);
  if (extension == ".csv") return to_csv(grid);
  return extension == ".md" ? to_markdown(whole_page(grid)) : to_html(whole_page(grid));
}

}  // namespace

int run_report(const Flags& flags) {
  const std::vector<std::string>& out_files = flags.report.out_files;
  report::Request request = report::read_request(flags.report);
  for (const std::string& file : out_files) check_out_file(file, inputs_of(request, flags.report.file));

  // Each cell frees what the next allocates again. Mapping that afresh took a third of the time.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TOP_PAD, 64 << 20);
  const report::Grid grid = compute_grid(std::move(request));
  for (const std::string& file : out_files) report::write_output(file, "--out", format_for(file, grid));
  fmt::print("{}", flags.json ? to_json(grid) : to_terminal(out_files.empty() ? whole_page(grid) : summary_page(grid)));
  return kExitDone;
}

}  // namespace headroom
