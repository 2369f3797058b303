// The results as an SVG picture: lines over the first swept variable, or bars if there is none.
#include <algorithm>
#include <array>
#include <cmath>

#include "cli/bench/results.h"
#include "cli/text.h"

namespace kernelserve::cli {
namespace {

constexpr double kLeft = 70;
constexpr double kTop = 70;
constexpr double kPlotWidth = 600;
constexpr double kPlotHeight = 360;
constexpr double kRowHeight = 20;
constexpr double kCharacterWidth = 7.5;  // Generous, since the viewer picks the font.
// Told apart with the common kinds of colour blindness. Later series repeat them with dashes.
constexpr std::array kColours = {"#0072b2", "#e69f00", "#009e73", "#cc79a7",
                                 "#56b4e9", "#d55e00", "#332288", "#999933"};
constexpr std::array kDashes = {"none", "7 3", "2 3", "7 3 2 3"};
constexpr const char* kGrey = "#666";

std::string Escaped(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    const bool is_markup = c == '<' || c == '>' || c == '&';
    escaped += is_markup ? StrCat("&#", int{c}, ";") : std::string(1, c < ' ' || c > '~' ? '?' : c);
  }
  return escaped;
}

std::string Label(double x, double y, std::string_view text, std::string_view anchor = "start") {
  return StrCat("<text x='", x, "' y='", y + 4, "' text-anchor='", anchor, "'>", Escaped(text),
                "</text>\n");
}

std::string Line(std::string_view points, std::string_view colour, std::string_view dashes = "none",
                 double width = 2) {
  return StrCat("<polyline points='", points, "' fill='none' stroke='", colour, "' stroke-width='",
                width, "' stroke-dasharray='", dashes, "'/>\n");
}

std::string At(double x, double y) { return StrCat(x, ",", y, " "); }

std::string Cross(double x, double y) {
  return Line(At(x - 6, y - 6) + At(x + 6, y + 6), "#c00") +
         Line(At(x - 6, y + 6) + At(x + 6, y - 6), "#c00");
}

std::string Circle(double x, double y, double radius, std::string_view fill,
                   std::string_view edge) {
  return StrCat("<circle cx='", x, "' cy='", y, "' r='", radius, "' fill='", fill, "' stroke='",
                edge, "'/>\n");
}

bool IsWrong(const Measurement& one) { return one.outcome == Measurement::Outcome::kWrong; }

template <typename Item>
size_t IndexAdding(std::vector<Item>& items, const Item& item) {
  const size_t index = std::ranges::find(items, item) - items.begin();
  if (index == items.size()) items.push_back(item);
  return index;
}

class Plot {
 public:
  explicit Plot(const BenchResults& results) : results_(results) {
    for (const Measurement& one : results.measurements) {
      if (one.timing) timed_.push_back(&one);
    }
    // Without a roofline: a product does many FLOPs for each byte, and other operators few.
    in_flops_ = std::ranges::any_of(timed_, [](const Measurement* one) {
      return one->roof ? one->roof->compute_bound : one->timing->flops > 10 * one->timing->bytes;
    });
    double highest = 0;
    for (const Measurement* one : timed_) {
      highest = std::max({highest, Rate(*one), Roof(*one)});
      if (!results.sweep.names.empty()) IndexAdding(columns_, results.sweep.points[one->point][0]);
    }
    ChooseTicks(highest > 0 && std::isfinite(highest) ? highest : 1);
  }

  std::string Draw() {
    columns_.size() > 1 ? DrawLines() : DrawBars();
    const std::string title =
        StrCat(results_.op, " on ", results_.device.name, " (", results_.device.id, ")");
    width_ = std::max(width_, 40 + 1.3 * kCharacterWidth * static_cast<double>(title.size()));
    return StrCat("<svg xmlns='http://www.w3.org/2000/svg' width='", width_, "' height='", height_,
                  "' font-family='sans-serif' font-size='12'>\n",
                  "<rect width='100%' height='100%' fill='white'/>\n<g font-size='16'>",
                  Label(20, 24, title), "</g>\n", body_, "</svg>\n");
  }

 private:
  double Rate(const Measurement& one) const {
    return in_flops_ ? one.timing->tflops : one.timing->gbps;
  }
  double Roof(const Measurement& one) const {
    return one.roof && one.share() > 0 ? Rate(one) / one.share() : 0;
  }
  std::string_view unit() const { return in_flops_ ? "TFLOP/s" : "GB/s"; }
  double top() const { return tick_ * ticks_; }

  void ChooseTicks(double highest) {
    const double decade = std::pow(10, std::floor(std::log10(highest / 6)));
    for (const double multiple : {10, 5, 2, 1}) {
      if (highest / (multiple * decade) <= 6) tick_ = multiple * decade;
    }
    ticks_ = static_cast<int>(std::floor(highest / tick_)) + 1;
  }

  // "K=64 D=2", from the variable at `first` on.
  std::string Values(const Measurement& one, size_t first) const {
    std::string text;
    for (size_t i = first; i < results_.sweep.names.size(); ++i) {
      text += StrCat(" ", results_.sweep.names[i], "=", results_.sweep.points[one.point][i]);
    }
    return text;
  }

  void Flag(const Measurement& one, double x, double y) {
    if (IsWrong(one)) body_ += Cross(x, y);
    if (one.below_floor()) body_ += Circle(x, y, 9, "none", "#c00");
  }

  void AddKey(double x, double& y, const std::string& sample, std::string_view text) {
    body_ += sample + Label(x + 36, y, text);
    width_ = std::max(width_, x + 50 + kCharacterWidth * static_cast<double>(text.size()));
    height_ = std::max(height_, (y += kRowHeight) + 10);
  }

  void AddCommonKeys(double x, double y) {
    if (results_.roofline) AddKey(x, y, Line(At(x, y) + At(x + 28, y), kGrey, "4 4"), "roofline");
    if (std::ranges::any_of(results_.measurements, IsWrong)) {
      AddKey(x, y, Cross(x + 14, y), "wrong result");
    }
    if (std::ranges::any_of(timed_, &Measurement::below_floor)) {
      AddKey(x, y, Circle(x + 14, y, 9, "none", "#c00"), "below the physical floor");
    }
  }

  double ColumnX(size_t column) const {
    return kLeft +
           kPlotWidth * (static_cast<double>(column) + 0.5) / static_cast<double>(columns_.size());
  }
  double RateY(double rate) const { return kTop + kPlotHeight * (1 - rate / top()); }

  void DrawAxes() {
    for (int i = 0; i <= ticks_; ++i) {
      const double y = RateY(i * tick_);
      body_ += Line(At(kLeft, y) + At(kLeft + kPlotWidth, y), i == 0 ? kGrey : "#ddd", "none", 1);
      body_ += Label(kLeft - 8, y, Digits(i * tick_), "end");
    }
    const size_t longest = std::ranges::max(columns_, {}, &std::string::size).size();
    const double room = kCharacterWidth * static_cast<double>((longest + 1) * columns_.size());
    const auto stride = static_cast<size_t>(std::ceil(room / kPlotWidth));
    for (size_t i = 0; i < columns_.size(); i += stride) {
      body_ += Label(ColumnX(i), RateY(0) + 16, columns_[i], "middle");
    }
    body_ += Label(kLeft - 8, kTop - 20, unit(), "end");
    body_ += Label(kLeft + kPlotWidth / 2, RateY(0) + 38, results_.sweep.names[0], "middle");
    height_ = RateY(0) + 60;
  }

  void DrawLines() {
    DrawAxes();
    std::vector<std::string> names;
    std::vector<std::string> lines;
    std::map<std::string, std::string> roofs;  // One for each setting of the other variables.
    std::string dots;
    for (const Measurement* one : timed_) {
      const std::string variant = one->variant.empty() ? "the server's choice" : one->variant;
      const size_t series = IndexAdding(names, variant + Values(*one, 1));
      const double x = ColumnX(IndexAdding(columns_, results_.sweep.points[one->point][0]));
      lines.resize(names.size());
      lines[series] += At(x, RateY(Rate(*one)));
      dots += Circle(x, RateY(Rate(*one)), 3, kColours[series % kColours.size()], "none");
      if (one->roof) roofs[Values(*one, 1)] += At(x, RateY(Roof(*one)));
    }
    for (const auto& [others, points] : roofs) body_ += Line(points, kGrey, "4 4");
    const double x = kLeft + kPlotWidth + 20;
    double y = kTop;
    for (size_t i = 0; i < names.size(); ++i) {
      const char* colour = kColours[i % kColours.size()];
      const char* dashes = kDashes[i / kColours.size() % kDashes.size()];
      body_ += Line(lines[i], colour, dashes);
      AddKey(x, y, Line(At(x, y) + At(x + 28, y), colour, dashes), names[i]);
    }
    body_ += dots;
    for (const Measurement* one : timed_) {
      const size_t column = IndexAdding(columns_, results_.sweep.points[one->point][0]);
      Flag(*one, ColumnX(column), RateY(Rate(*one)));
    }
    AddCommonKeys(x, y);
  }

  void DrawBars() {
    std::vector<std::string> names;
    double left = kLeft;
    for (const Measurement* one : timed_) {
      names.push_back(one->kernel_name() + Values(*one, 0));
      left = std::max(left, 30 + kCharacterWidth * static_cast<double>(names.back().size()));
    }
    const auto rate_x = [&](double rate) { return left + kPlotWidth * rate / top(); };
    const double bottom = kTop + kRowHeight * (static_cast<double>(timed_.size()) - 0.5);
    for (int i = 0; i <= ticks_; ++i) {
      const double x = rate_x(i * tick_);
      body_ +=
          Line(At(x, kTop - kRowHeight / 2) + At(x, bottom), i == 0 ? kGrey : "#ddd", "none", 1);
      body_ += Label(x, bottom + 14, Digits(i * tick_), "middle");
    }
    body_ += Label(left + kPlotWidth / 2, bottom + 36, unit(), "middle");
    for (size_t i = 0; i < timed_.size(); ++i) {
      const Measurement& one = *timed_[i];
      const double y = kTop + kRowHeight * static_cast<double>(i);
      const double end = rate_x(Rate(one));
      const double roof = rate_x(Roof(one));
      body_ += Label(left - 8, y, names[i], "end");
      body_ += Line(At(left, y) + At(end, y), kColours[0], "none", 14);
      if (one.roof) body_ += Line(At(roof, y - 8) + At(roof, y + 8), kGrey, "4 4");
      body_ += Label(left + kPlotWidth + 14, y, Digits(Rate(one)));
      Flag(one, end, y);
    }
    width_ = left + kPlotWidth + 90;
    height_ = bottom + 56;
    AddCommonKeys(left, bottom + 56);
  }

  const BenchResults& results_;
  std::vector<const Measurement*> timed_;
  std::vector<std::string> columns_;  // The first variable's values.
  bool in_flops_ = false;
  double tick_ = 1;
  int ticks_ = 1;
  double width_ = 0;
  double height_ = 0;
  std::string body_;
};

}  // namespace

std::string BenchSvg(const BenchResults& results) { return Plot(results).Draw(); }

}  // namespace kernelserve::cli
