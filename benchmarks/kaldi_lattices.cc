// Times one of Kaldi's operations on word lattices. It prints the minimum time in seconds, and a
// checksum of the result that the caller compares with its own.
//
// Usage: lattices LATTICES LM OPERATION NBEST_SIZE
//
// OPERATION is "posteriors", "n-best", "rescoring" or "MBR decoding". Both files have the format of
// kaldi_arcs.h. In LATTICES, an arc's label is its duration in frames. In LM, an arc with word 0 is
// a back-off arc.
#include <iostream>
#include <limits>

#include "base/timer.h"
#include "fstext/deterministic-fst.h"
#include "fstext/fstext-utils.h"
#include "kaldi_arcs.h"
#include "lat/determinize-lattice-pruned.h"
#include "lat/lattice-functions.h"
#include "lat/sausages.h"

using namespace kaldi;

constexpr double kBudgetSeconds = 1;
constexpr double kDeterminizationBeam = 8.0;

// Returns the sum of the posteriors of all arcs, including the final arcs.
double SumArcPosteriors(const CompactLattice &lattice) {
  std::vector<double> alphas, betas;
  ComputeCompactLatticeAlphas(lattice, &alphas);
  ComputeCompactLatticeBetas(lattice, &betas);
  double sum = 0;
  for (int state = 0; state < lattice.NumStates(); state++) {
    for (fst::ArcIterator<CompactLattice> iter(lattice, state); !iter.Done(); iter.Next()) {
      const CompactLatticeArc &arc = iter.Value();
      sum += Exp(alphas[state] - ConvertToCost(arc.weight) + betas[arc.nextstate] - betas[0]);
    }
  }
  return sum + 1;  // The posteriors of the final weights sum to 1.
}

// Extracts the n-best list, and returns the cost of its best path. The lattice is determinised
// first, so that the word sequences are distinct.
double FindNbestPaths(const CompactLattice &lattice, int nbest_size) {
  Lattice expanded;
  ConvertLattice(lattice, &expanded, /*invert=*/false);
  fst::TopSort(&expanded);
  fst::ArcSort(&expanded, fst::ILabelCompare<LatticeArc>());
  CompactLattice determinized;
  fst::DeterminizeLatticePruned(expanded, kDeterminizationBeam, &determinized);
  ConvertLattice(determinized, &expanded);
  Lattice nbest;
  fst::ShortestPath(expanded, &nbest, nbest_size);
  std::vector<Lattice> paths;
  fst::ConvertNbestToVector(nbest, &paths);
  return ConvertToCost(fst::ShortestDistance(nbest));
}

// Composes the lattice with the language model. Returns the result's total score if
// `compute_checksum` is true, and otherwise 0, so that the timed runs do only the composition.
double RescoreLattice(const CompactLattice &lattice, const fst::StdConstFst &lm,
                      bool compute_checksum) {
  fst::BackoffDeterministicOnDemandFst<fst::StdArc> deterministic_lm(lm);
  CompactLattice rescored;
  ComposeCompactLatticeDeterministic(lattice, &deterministic_lm, &rescored);
  if (!compute_checksum) return 0;
  fst::TopSort(&rescored);
  std::vector<double> betas;
  ComputeCompactLatticeBetas(rescored, &betas);
  return betas[0];
}

// Reads all lattices of a file. Each arc gets a dummy alignment with the arc's duration.
std::vector<CompactLattice> ReadLattices(const char *path) {
  std::ifstream stream(path, std::ios::binary);
  std::vector<CompactLattice> lattices;
  while (stream.peek() != EOF) {
    lattices.push_back(ReadFst<CompactLatticeArc>(stream, [](ArcRecord arc) {
      const std::vector<int32> alignment(std::max(arc.label, 0), 1);
      const CompactLatticeWeight weight(LatticeWeight(-arc.score, 0), alignment);
      return CompactLatticeArc(arc.word, arc.word, weight, arc.dst);
    }));
  }
  return lattices;
}

// Reads the language model as an acceptor whose arcs are sorted by word.
fst::StdConstFst ReadLanguageModel(const char *path) {
  std::ifstream stream(path, std::ios::binary);
  auto lm = ReadFst<fst::StdArc>(stream, [](ArcRecord arc) {
    return fst::StdArc(arc.word, arc.word, -arc.score, arc.dst);
  });
  fst::ArcSort(&lm, fst::ILabelCompare<fst::StdArc>());
  return fst::StdConstFst(lm);
}

int main(int, char **argv) {
  const std::vector<CompactLattice> lattices = ReadLattices(argv[1]);
  const fst::StdConstFst lm = ReadLanguageModel(argv[2]);
  const std::string operation = argv[3];
  const int nbest_size = std::stoi(argv[4]);

  auto run_operation = [&](bool compute_checksum) {
    double checksum = 0;
    for (const auto &lattice : lattices) {
      if (operation == "posteriors") {
        checksum += SumArcPosteriors(lattice);
      } else if (operation == "n-best") {
        checksum += FindNbestPaths(lattice, nbest_size);
      } else if (operation == "rescoring") {
        checksum += RescoreLattice(lattice, lm, compute_checksum);
      } else {
        checksum += MinimumBayesRisk(lattice).GetBayesRisk();
      }
    }
    return checksum;
  };

  const double checksum = run_operation(/*compute_checksum=*/true);
  double min_seconds = std::numeric_limits<double>::infinity();
  double total_seconds = 0;
  while (total_seconds < kBudgetSeconds) {
    Timer timer;
    // Storing the result in a volatile prevents the compiler from removing the computation.
    volatile double result = run_operation(/*compute_checksum=*/false);
    const double seconds = timer.Elapsed();
    min_seconds = std::min(min_seconds, seconds);
    total_seconds += seconds;
  }
  std::cout << min_seconds << " " << checksum << "\n";
}
