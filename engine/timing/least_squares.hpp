#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

namespace dynamo {

/// A small least-squares problem, as `products * x = targets`. The matrix must be positive definite.
template <std::size_t Terms>
struct normal_equations {
  using vector = std::array<double, Terms>;

  std::array<vector, Terms> products{};
  vector targets{};

  /// Asks that the sum of `factors` times the unknowns be `target`.
  void add(const vector& factors, double target, double weight = 1) {
    for (std::size_t row = 0; row < Terms; ++row) {
      targets[row] += weight * factors[row] * target;
      for (std::size_t column = 0; column < Terms; ++column)
        products[row][column] += weight * factors[row] * factors[column];
    }
  }

  /// Gaussian elimination, which such a matrix allows without pivoting.
  vector solve() const {
    auto [left, right] = *this;
    for (std::size_t pivot = 0; pivot < Terms; ++pivot) {
      for (std::size_t row = 0; row < Terms; ++row) {
        if (row == pivot)
          continue;
        const double factor = left[row][pivot] / left[pivot][pivot];
        for (std::size_t column = pivot; column < Terms; ++column)
          left[row][column] -= factor * left[pivot][column];
        right[row] -= factor * right[pivot];
      }
    }
    for (std::size_t row = 0; row < Terms; ++row)
      right[row] /= left[row][row];
    return right;
  }

  /// Holds the most negative term at zero, until none is.
  vector solve_non_negative() const {
    auto rest = *this;
    while (true) {
      const auto solution = rest.solve();
      const auto worst = static_cast<std::size_t>(std::ranges::min_element(solution) - solution.begin());
      if (!(solution[worst] < 0))
        return solution;
      for (std::size_t other = 0; other < Terms; ++other)
        rest.products[worst][other] = rest.products[other][worst] = other == worst ? 1 : 0;
      rest.targets[worst] = 0;
    }
  }
};

}  // namespace dynamo
