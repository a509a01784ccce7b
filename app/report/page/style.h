// The pages' style sheet.
#pragma once

#include <string_view>

namespace headroom::report {

inline constexpr std::string_view kStyleSheet = R"css(
:root { --ink: #1b2430; --soft: #566170; --rule: #d9dee5; --wash: #f4f6f9; --accent: #1f4e79; color-scheme: light }
* { box-sizing: border-box; -webkit-print-color-adjust: exact; print-color-adjust: exact }
html { font: 15px/1.45 system-ui, -apple-system, "Segoe UI", Roboto, "Liberation Sans", Arial, sans-serif }
body { margin: 0 auto; max-width: 1240px; padding: 2.2rem 2rem 3rem; color: var(--ink); background: #fff;
  overflow-wrap: break-word; font-variant-numeric: tabular-nums }
h1 { font-size: 1.9rem; line-height: 1.2; margin: 0 0 .6rem; letter-spacing: -.01em }
h2 { font-size: 1.3rem; margin: 2.2rem 0 .6rem; padding-bottom: .3rem; border-bottom: 2px solid var(--accent) }
p, ul { margin: .5rem 0 }
ul { padding-left: 1.2rem }
li { margin: .3rem 0 }
small { display: block; font-size: .82rem; font-weight: 400; line-height: 1.35; color: var(--soft) }
code, pre { font: .8rem/1.45 ui-monospace, Menlo, Consolas, "Liberation Mono", monospace }
pre { margin: .6rem 0; padding: .7rem .9rem; background: var(--wash); border-radius: 6px; white-space: pre-wrap }
code span, pre span { display: inline-block; max-width: 100%; overflow-wrap: anywhere }
.flag { white-space: nowrap }
p.muted { color: var(--soft); font-size: .9rem }
p.good, p.warning, p.bad { padding: .7rem 1rem; font-size: 1.08rem; border-left: 5px solid var(--edge) }
.good { background: #e3f3e8; --edge: #1d7a43 }
.warning { background: #fdf1cf; --edge: #a87400 }
p.bad { background: #fbe7e4; --edge: #b3261e }
td.bad { color: #8f231c; background: repeating-linear-gradient(135deg, #fff 0 5px, #f9edeb 5px 7px) }
td.muted { color: var(--soft) }
.strong { font-weight: 600 }

dl { display: flex; flex-wrap: wrap; gap: .6rem; margin: 1rem 0 }
dl div { flex: 1 1 9.5rem; min-width: 0; padding: .6rem .9rem; background: var(--wash); border-radius: 6px }
dt { font-size: .82rem; color: var(--soft) }
dd { margin: 0; font-size: 1.25rem; font-weight: 600 }

.tables { display: flex; flex-wrap: wrap; gap: 1.2rem 2rem; margin: .9rem 0 }
.tables > div { flex: 1 1 auto; min-width: 0; max-width: 100% }
.tables > div:has(.figures:not(.stacks)) { max-width: min(100%, 42rem) }
.tables + .tables { margin-top: 1.6rem }
.tables.matrices { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, var(--least)), 1fr)) }
.scroll { overflow-x: auto }
h3, figcaption { margin: 0 0 .3rem; font-size: 1rem; font-weight: 600 }
table { width: 100%; border-collapse: collapse; font-size: .93rem }
th, td { padding: .42rem .7rem; text-align: left; vertical-align: top }
tr > :first-child { padding-left: 0 }
thead th { font-size: .82rem; font-weight: 600; color: var(--soft); vertical-align: bottom }
tbody { border-top: 1px solid var(--rule) }
tbody:last-child { border-bottom: 1px solid var(--rule) }
tbody th { font-weight: 600 }
.figures tr > :not(:first-child) { text-align: right; white-space: nowrap }
.figures tbody th { font-weight: 400 }
.figures tbody th.strong { font-weight: 600 }
.words tbody th { min-width: 9rem }
.counts { table-layout: fixed }
.counts tr > :first-child { width: 18% }
.under td { padding-top: 0 }
.under code { color: var(--soft) }
.matrix { table-layout: fixed; min-width: calc(var(--least) - 2rem) }
.matrix tr > :not(:first-child) { text-align: center; padding: .35rem .2rem; border: 2px solid #fff }
.matrix tbody, .matrix tbody:last-child { border: 0 }
.matrix tr > :first-child { width: 7.6rem; padding-right: .2rem }
.matrix td.good, .matrix td.warning { font-weight: 600 }

.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 19rem), 1fr)); gap: 1.2rem 1.8rem;
  margin: .7rem 0 }
figure { margin: 0; min-width: 0; max-width: 32rem }
figure.wide { max-width: none }
figure > svg, figure > div > svg { display: block; width: 100%; height: auto; overflow: visible }
figure .on-narrow { display: none }
svg text { font-size: 12px; fill: var(--soft) }
svg text.label { fill: var(--ink); font-weight: 600; paint-order: stroke; stroke: #fff; stroke-width: 3px;
  stroke-linejoin: round }
.legend { display: flex; flex-wrap: wrap; gap: .1rem .9rem; margin: .3rem 0; font-size: .82rem }
.legend span { min-width: 0 }
.legend svg { margin-right: .3rem; vertical-align: -2px }
.fills { position: absolute }

@media screen and (max-width: 700px) {
  html { font-size: 14px }
  body { padding: 1.2rem .9rem }
  h1 { font-size: 1.5rem }
  th, td { padding: .4rem }
  figure .on-wide { display: none }
  figure .on-narrow { display: block }
  .matrix { min-width: calc(var(--least) * .74); font-size: .82rem }
  .matrix small { font-size: .74rem }
  .matrix tr > :first-child { width: 5.8rem }
  .stacks, .stacks tbody, .stacks tr, .stacks th, .stacks td { display: block }
  .stacks thead { display: none }
  .stacks tbody { padding: .4rem 0 }
  .stacks tr { display: grid; grid-template-columns: 1fr 1fr; gap: .3rem .8rem }
  .stacks tr > *, .stacks tr > :not(:first-child) { min-width: 0; padding: 0; text-align: left; white-space: normal }
  .stacks.words tr:not(:has(> :nth-child(4))) { grid-template-columns: 1fr }
  .stacks.counts tr { grid-template-columns: repeat(auto-fit, minmax(5rem, 1fr)); column-gap: .4rem }
  .stacks.figures tr { grid-template-columns: repeat(3, 1fr); column-gap: .4rem }
  .stacks tr > :first-child { grid-column: 1 / -1; width: auto }
  .stacks .under { margin-top: .3rem }
  .stacks td:empty { display: none }
  .stacks td[data-column]::before { content: attr(data-column); display: block; font-size: .78rem; font-weight: 400;
    color: var(--soft) }
}
@page { margin: 14mm 12mm }
@media print {
  html { font-size: 10px }
  small, .legend, dt { font-size: .86rem }
  .tables { column-gap: 1rem }
  .matrix { min-width: 0 }
  .figures th, .figures td { padding: .3rem .4rem }
  body { max-width: none; padding: 0 }
  h2, h3, h2 + p { break-after: avoid }
  tbody, section, dl, li, .matrices > div { break-inside: avoid }
  .scroll { overflow: visible }
  .legend svg { zoom: .7 }
}
)css";

}  // namespace headroom::report
