// From a problem to its jobs.
#pragma once

#include <string>

#include "kernels/ops/reduction/op.h"

namespace kernelserve::reduction {

class JobPlanner {
 public:
  explicit JobPlanner(const Problem& problem) : problem_(problem), op_(problem.op->name) {
    const auto [first, end] = *AxesOf(problem);
    job_.view = AxisView::Of(problem.input(kX).shape, first, end);
    job_.groups = job_.lines();
    job_.x = Input(kX);
  }

  Jobs Plan() && {
    if (op_ == "mse_loss") {
      PlanSquaredError();
    } else if (op_ == "cross_entropy") {
      PlanCrossEntropy();
    } else if (op_ == "softmax" || op_.ends_with("_norm")) {
      PlanNorm();
    } else {
      job_.statistic = op_ == "max" ? Statistic::kMax : Statistic::kSum;
      if (op_ == "mean") job_.divisor = static_cast<float>(job_.view.length);
      job_.reduced = Output(kOut);
      plan_.jobs = {job_};
    }
    return std::move(plan_);
  }

 private:
  Array Input(int index) const {
    if (index >= std::ssize(problem_.inputs) || !problem_.has_input(index)) return {};
    return {Array::Place::kInput, problem_.input(index).dtype, index};
  }
  Array Output(int index) const {
    if (index >= std::ssize(problem_.outputs) || !problem_.has_output(index)) return {};
    return {Array::Place::kOutput, problem_.output(index).dtype, index};
  }
  Array Floats(int64_t count) {
    return {Array::Place::kWorkspace, DType::kF32, plan_.workspace.Add(count * 4)};
  }
  void KeepNorms() {
    for (Array* part : {&job_.shifts, &job_.scales, &job_.offsets}) *part = Floats(job_.groups);
  }

  void PlanNorm() {
    job_.statistic = op_ == "rms_norm" ? Statistic::kSquares : Statistic::kMoments;
    if (op_ == "softmax") {
      job_.statistic = Statistic::kSoftmax;
      job_.formula = Formula::kExp;
    } else {
      job_.eps = static_cast<float>(problem_.GetFloat("eps"));
    }
    job_.weight = Input(kWeight);
    job_.bias = Input(kBias);
    job_.mean = Output(kMean);
    job_.rstd = Output(kRstd);
    job_.mapped = Output(kOut);
    if (op_ == "batch_norm") {
      // Each image's channel is a line. With one value in each, lines run down the batch instead.
      const auto [images, channels, values] = job_.view;
      job_.view = values == 1 ? AxisView{1, images, channels} : AxisView{images * channels, values};
      job_.groups = channels;
      if (!IsTraining(problem_)) job_.statistic = Statistic::kGiven;
      job_.affine_by_group = true;
      job_.momentum = static_cast<float>(problem_.GetFloat("momentum"));
      job_.running_mean = Input(kRunningMean);
      job_.running_var = Input(kRunningVar);
      if (job_.running_mean.present()) {
        job_.new_running_mean = Output(kNewRunningMean);
        job_.new_running_var = Output(kNewRunningVar);
      }
    }
    KeepNorms();
    plan_.jobs = {job_};
  }

  void PlanSquaredError() {
    const std::string& reduction = problem_.GetString("reduction");
    job_.subtracted = Input(kTarget);
    if (reduction == "mean") job_.divisor = static_cast<float>(job_.view.length);
    Job loss = job_;
    if (reduction == "none") {
      loss.formula = Formula::kSquare;
      loss.mapped = Output(kOut);
    } else {
      loss.statistic = Statistic::kSquares;
      loss.reduced = Output(kOut);
    }
    plan_.jobs = {loss};
    job_.divisor /= 2;
    job_.mapped = Output(kGrad);
    if (job_.mapped.present()) plan_.jobs.push_back(job_);
  }

  void PlanCrossEntropy() {
    const std::string& reduction = problem_.GetString("reduction");
    job_.target = Input(kTarget);
    job_.classes = {job_.groups, job_.target.dtype, job_.view.length, true,
                    problem_.GetInt("ignore_index")};
    if (problem_.has_output(kGrad)) KeepNorms();
    Job losses = job_;
    losses.statistic = Statistic::kSoftmax;
    losses.reduced = reduction == "none" ? Output(kOut) : Floats(job_.groups);
    if (reduction == "mean") losses.counted = Floats(job_.groups);
    plan_.jobs = {losses};

    const auto add_sum = [&](const Array& of, const Array& sum) {
      plan_.jobs.push_back({.statistic = Statistic::kSum,
                            .view = {1, job_.groups, 1},
                            .groups = 1,
                            .x = of,
                            .counted_divisor = job_.counted_divisor,
                            .reduced = sum});
    };
    if (reduction == "mean") {
      const Array count = Floats(1);
      add_sum(losses.counted, count);
      job_.counted_divisor = count;
    }
    if (reduction != "none") add_sum(losses.reduced, Output(kOut));
    job_.formula = Formula::kExp;
    job_.mapped = Output(kGrad);
    if (job_.mapped.present()) plan_.jobs.push_back(job_);
  }

  const Problem& problem_;
  const std::string& op_;
  Job job_;  // What the problem's jobs have in common.
  Jobs plan_;
};

}  // namespace kernelserve::reduction
