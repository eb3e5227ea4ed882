// Runs two models in one program, and two instances of the first, each on a thread of its own. It fails unless each
// gives what it gave alone. The second model was tuned with `--name det`. CMakeLists.txt says how to build it.
#include <cstring>
#include <future>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

#include "det.h"
#include "model.h"

using Tensors = std::vector<std::vector<char>>;

// Owns one instance. The template's arguments are one library's type and functions.
template <class Model, auto inputs, auto outputs, auto create, auto run, auto destroy, auto error> class Network {
  public:
    Network() {
        Model *made = nullptr;
        require(create(&made, 0));
        model.reset(made);
    }

    Tensors operator()(const Tensors &given) {
        Tensors results = filled(outputs, 0);
        std::vector<const void *> from;
        std::vector<void *> to;
        for (const auto &tensor : given) from.push_back(tensor.data());
        for (auto &tensor : results) to.push_back(tensor.data());
        require(run(model.get(), from.data(), to.data()));
        return results;
    }

    // Floats have that value, and integers are 0.
    static Tensors inputs_of(float value) { return filled(inputs, value); }

  private:
    static void require(int status) {
        if (status != TKD_OK) throw std::runtime_error(error(status));
    }

    template <class Describe> static Tensors filled(Describe describe, float value) {
        int count = 0;
        const auto *described = describe(&count);
        Tensors tensors;
        for (int n = 0; n < count; n++) {
            auto &bytes = tensors.emplace_back(described[n].bytes);
            if (std::strcmp(described[n].dtype, "float32") != 0) continue;
            for (size_t at = 0; at < bytes.size(); at += sizeof value) std::memcpy(&bytes[at], &value, sizeof value);
        }
        return tensors;
    }

    std::unique_ptr<Model, decltype(destroy)> model{nullptr, destroy};
};

using Classifier = Network<tkd_model, tkd_inputs, tkd_outputs, tkd_create, tkd_run, tkd_destroy, tkd_error>;
using Detector = Network<det_model, det_inputs, det_outputs, det_create, det_run, det_destroy, det_error>;

// The run alone is over before the thread starts.
template <class Net> std::packaged_task<bool()> repeated(float value) {
    Tensors given = Net::inputs_of(value), alone = Net()(given);
    return std::packaged_task<bool()>([=] {
        Net network;
        for (int n = 0; n < 50; n++) {
            if (network(given) != alone) return false;
        }
        return true;
    });
}

int main() try {
    std::packaged_task<bool()> tasks[] = {repeated<Classifier>(0.5), repeated<Classifier>(-1), repeated<Detector>(1)};
    std::vector<std::future<void>> threads;
    for (auto &task : tasks) threads.push_back(std::async(std::launch::async, std::ref(task)));
    for (auto &thread : threads) thread.get();
    for (auto &task : tasks) {
        if (!task.get_future().get()) throw std::runtime_error("an instance gave other outputs than it did alone");
    }
    std::cout << "three instances ran at once, and each gave what it gave alone\n";
} catch (const std::exception &failure) {
    std::cerr << failure.what() << '\n';
    return 1;
}
